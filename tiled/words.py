"""Wording that messages share."""


def counted(number: int, noun: str, plural: str = "") -> str:
    """As "1 channel" and "2 channels". Give `plural` where adding an s does not make it."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
