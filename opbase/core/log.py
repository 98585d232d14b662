"""The package's logger. It is silent until the program configures `logging`."""

import logging

log = logging.getLogger("opbase")
log.addHandler(logging.NullHandler())
