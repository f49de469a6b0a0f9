"""Distinguishing a rejected TLS certificate, which no retry can fix, from a network failure."""

import ssl


def describe_certificate_error(error: BaseException | None) -> str | None:
    """Return the reason if `error` or one of its causes is a rejected certificate."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            reason = getattr(error, "verify_message", None) or str(error)
            return f"the server's TLS certificate was rejected ({reason.rstrip('.')})"
        error = error.__cause__ or error.__context__
    return None


def get_certificate_fix(setting: str = "SSL_CERT_FILE") -> str:
    """Return advice that names `setting`, the HTTP library's source of certificate authorities."""
    return (
        f"if a proxy or your institution signs the certificate, set {setting} to that authority's "
        "PEM file; if not, check the URL and this machine's clock, or contact the server's owner"
    )
