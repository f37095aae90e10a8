"""Nasdaq's TotalView-ITCH 5.0, which BX and PSX send too.

Prices are whole numbers with four implied decimals, and the circuit breaker's levels have eight.
A timestamp is nanoseconds since midnight. Strings are padded with spaces.
"""

from typing import Final

from tiled.formats.schema import Column, Schema, Table

# Each field is its name, and then "u" or "S" with its bytes.
_HEAD: Final = "stock_locate:u2 tracking_number:u2 timestamp:u6"
_ORDER: Final = "order_reference:u8 side:S1 shares:u4 stock:S8 price:u4"
_EXECUTION: Final = "order_reference:u8 shares:u4 match_number:u8"
_MESSAGES: Final = {
    "S SystemEvent": "event_code:S1",
    "R StockDirectory": (
        "stock:S8 market_category:S1 financial_status:S1 round_lot_size:u4 round_lots_only:S1 "
        "issue_classification:S1 issue_subtype:S2 authenticity:S1 short_sale_threshold:S1 "
        "ipo_flag:S1 luld_tier:S1 etp_flag:S1 etp_leverage:u4 inverse:S1"
    ),
    "H StockTradingAction": "stock:S8 trading_state:S1 reserved:S1 reason:S4",
    "Y RegShoRestriction": "stock:S8 action:S1",
    "L MarketParticipantPosition": (
        "mpid:S4 stock:S8 primary_market_maker:S1 market_maker_mode:S1 participant_state:S1"
    ),
    "V MwcbDeclineLevel": "level_1:u8 level_2:u8 level_3:u8",
    "W MwcbStatus": "breached_level:S1",
    "K IpoQuotingPeriod": "stock:S8 release_time:u4 release_qualifier:S1 price:u4",
    "J LuldAuctionCollar": "stock:S8 reference_price:u4 upper_price:u4 lower_price:u4 extension:u4",
    "h OperationalHalt": "stock:S8 market_code:S1 action:S1",
    "A AddOrder": _ORDER,
    "F AddOrderWithMpid": f"{_ORDER} mpid:S4",
    "E OrderExecuted": _EXECUTION,
    "C OrderExecutedWithPrice": f"{_EXECUTION} printable:S1 price:u4",
    "X OrderCancel": "order_reference:u8 shares:u4",
    "D OrderDelete": "order_reference:u8",
    "U OrderReplace": "order_reference:u8 new_order_reference:u8 shares:u4 price:u4",
    "P Trade": f"{_ORDER} match_number:u8",
    "Q CrossTrade": "shares:u8 stock:S8 price:u4 match_number:u8 cross_type:S1",
    "B BrokenTrade": "match_number:u8",
    "I Imbalance": (
        "paired_shares:u8 imbalance_shares:u8 direction:S1 stock:S8 far_price:u4 near_price:u4 "
        "reference_price:u4 cross_type:S1 price_variation:S1"
    ),
    "N RetailInterest": "stock:S8 interest_flag:S1",
    "O DirectListing": (
        "stock:S8 open_eligibility:S1 minimum_price:u4 maximum_price:u4 near_price:u4 "
        "near_time:u8 lower_collar:u4 upper_collar:u4"
    ),
}


def _table(name: str, fields: str) -> Table:
    columns, offset = [], 1
    for each in f"{_HEAD} {fields}".split():
        column, kind = each.split(":")
        columns.append(Column(column, offset, int(kind[1:]), kind[0]))
        offset += columns[-1].size
    return Table(name, tuple(columns), offset)


ITCH50: Final = Schema(
    "ITCH 5.0",
    {ord(title[0]): _table(title[2:], fields) for title, fields in _MESSAGES.items()},
    order="big",
    header=0,
    template=(0, 1),
)
