"""HTTP on the daemon's port: health, metrics, status and the status page."""

import functools
import string
from typing import TYPE_CHECKING

from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.service import Service

if TYPE_CHECKING:
    from pgserver.protocols.http.site import Site


class HttpService(Service):
    first_bytes = string.ascii_letters.encode()

    @functools.cached_property
    def _site(self) -> "Site":
        # Imported on first use: most daemons that `pgcomm run` starts never see HTTP.
        from pgserver.protocols.http.site import Site

        return Site(self.server)

    def accept(self, connection: Connection) -> Conversation:
        return self._site.accept(connection)
