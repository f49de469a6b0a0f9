"""The `fast` model: small readouts on a frozen image encoder."""
