"""Reading a TLS certificate and its key, for the daemon as a server or as a client of etcd."""

import ssl

from pgserver.errors import StartError


def load_certificate(context: ssl.SSLContext, certificate: str, key: str | None) -> None:
    """Raises StartError."""

    def no_password() -> bytes:
        raise StartError("the TLS key is encrypted: give one without a password")

    files = f"the TLS certificate {certificate} and key {key or certificate}"
    try:
        context.load_cert_chain(certificate, key, no_password)
    except ssl.SSLError as error:
        cause = "they do not match" if "MISMATCH" in str(error) else "they must be in PEM form"
        raise StartError(f"cannot use {files}: {cause}") from None
    except OSError as error:
        raise StartError(f"cannot read {files}: {error.strerror}") from None
