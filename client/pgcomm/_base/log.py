"""The `pgcomm` logger. It is left to the application, unless `PGCOMM_LOG` asks for output."""

import logging
import os

log = logging.getLogger("pgcomm")


def apply_log_setting() -> None:
    setting = os.environ.get("PGCOMM_LOG", "").strip()
    if not setting:
        return
    level = logging.getLevelNamesMapping().get(setting.upper())
    if level is None:
        raise ValueError(f"PGCOMM_LOG is {setting!r}: use debug, info, warning or error")
    log.setLevel(level)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s pgcomm: %(message)s"))
        log.addHandler(handler)
