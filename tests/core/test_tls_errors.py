"""Each HTTP client against a TLS server on loopback whose certificate it must reject."""

import datetime
import ipaddress
import ssl
from contextlib import contextmanager

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.fetch.download import download_with_retries
from avgaze.preprocessing.fetch.weights import open_checkpoint_file
from avgaze.preprocessing.shards.http_storage import HttpStorage
from avgaze.preprocessing.shards.s3_client import S3Bucket
from tests.support.file_server import FileServer
from tests.support.workspaces import create_workspace

CONTENT = b"the file's content"


@contextmanager
def serve_tls(directory, *, address="127.0.0.1", valid_days=1):
    """Serve `shards/lab/a.bin` with a self-signed certificate, which is in `certificate.pem`."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - 2 * day, now + valid_days * day
    )
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (directory / "certificate.pem").write_bytes(certificate.public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "certificate.pem", directory / "key.pem")
    (directory / "shards" / "lab").mkdir(parents=True)
    (directory / "shards" / "lab" / "a.bin").write_bytes(CONTENT)
    with FileServer(directory, context) as server:
        yield server.url


def download_file(url, directory, *mirrors):
    urls, target = [f"{url}/shards/lab/a.bin", *mirrors], directory / "raw" / "a.bin"
    download_with_retries(urls, target, check_file=str, fix="get it by hand", on_progress=int)
    return target.read_bytes()


def download_weights(url, directory):
    workspace = create_workspace(directory / "workspace", "")
    with open_checkpoint_file(workspace, "deepnet", f"{url}/shards/lab/a.bin", repin=False) as (
        path,
        _,
    ):
        return path.read_bytes()


def stream_file(url, directory):
    return b"".join(HttpStorage(url, directory / "shards" / "lab", "").iter_chunks("a.bin"))


def read_object(url, directory):
    options = {"endpointurl": url, "allow_anonymous_login": "true", "region": "us-east-1"}
    return S3Bucket("s3://shards/lab", options, "").read_range("a.bin", 0, 100, directory)


@pytest.fixture(autouse=True)
def forbid_retry_delays(monkeypatch):
    def check_delay(delay_s):
        assert not delay_s, "a rejected certificate must not be retried"

    monkeypatch.setattr("time.sleep", check_delay)


@pytest.mark.parametrize(
    ("request_file", "variable"),
    [
        (download_file, "SSL_CERT_FILE"),
        (download_weights, "SSL_CERT_FILE"),
        (stream_file, "SSL_CERT_FILE"),
        (read_object, "AWS_CA_BUNDLE"),
    ],
)
def test_client_reports_unknown_authority_with_working_fix(
    tmp_path, monkeypatch, request_file, variable
):
    with serve_tls(tmp_path) as url:
        with pytest.raises(AvgazeError, match=f"(?s)rejected .self.signed.*{variable}") as caught:
            request_file(url, tmp_path)
        assert "again" not in str(caught.value) and "no connection" not in str(caught.value)
        monkeypatch.setenv(variable, str(tmp_path / "certificate.pem"))
        assert request_file(url, tmp_path) == CONTENT


@pytest.mark.parametrize(
    ("options", "reason"), [({"valid_days": -1}, "expired"), ({"address": "127.0.0.2"}, "mismatch")]
)
def test_download_reports_reason_for_rejected_certificate(tmp_path, monkeypatch, options, reason):
    with serve_tls(tmp_path, **options) as url:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
        with pytest.raises(AvgazeError, match=f"certificate was rejected .*{reason}"):
            download_file(url, tmp_path)


def test_download_tries_next_mirror_after_rejected_certificate(tmp_path):
    with serve_tls(tmp_path) as url, FileServer(tmp_path) as mirror:
        assert download_file(url, tmp_path, f"{mirror.url}/shards/lab/a.bin") == CONTENT


def test_download_reports_missing_certificate_file(tmp_path, monkeypatch, server):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(AvgazeError, match=r"(?s)SSL_CERT_FILE.*absent\.pem"):
        download_file(server.url, tmp_path)
