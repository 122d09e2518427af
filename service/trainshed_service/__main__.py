"""`python -m trainshed_service`: the service, set up by `TRAINSHED_*` variables alone."""

import sys

from trainshed_core.errors import CannotStart
from trainshed_service.serve import serve
from trainshed_service.settings import Settings

try:
    serve(Settings())
except CannotStart as error:
    sys.exit(str(error))
