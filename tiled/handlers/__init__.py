"""Handlers: functions of the administrator's that run inside the tile. See docs/handlers.md."""
