"""What AWS asks of a client beyond what the test server does."""

import random

import pytest

from support.building import contents
from tokenmill import StorageError, storage


def test_every_kind_of_upload_is_taken_by_a_bucket_with_object_lock(s3, aws, monkeypatch):
    monkeypatch.setattr("tokenmill.storage.s3._PART_SIZE", 5 << 20)
    aws.object_lock, large = True, random.Random(0).randbytes(6 << 20)
    storage.write(f"{s3}/small", b"small")
    storage.write(f"{s3}/large", large)
    assert storage.compare_and_swap(f"{s3}/swapped", b"new", None)
    with storage.draft(s3) as draft:
        draft.write(large)
        draft.commit(f"{s3}/drafted")
    assert contents(s3) == {"small": b"small", "large": large, "swapped": b"new", "drafted": large}
    assert sum("partNumber" in path for _, path, _ in aws.requests) == 4


@pytest.fixture
def use_token(tmp_path, monkeypatch):
    """Replaces the credentials in their file, as a job's sidecar does."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    keys = "[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy-secret\n"
    return lambda token: (tmp_path / "credentials").write_text(f"{keys}aws_session_token = {token}")


def test_replaced_credentials_are_picked_up_each_time_a_token_expires(s3, aws, request):
    storage.write(f"{s3}/a", b"text")
    use_token = request.getfixturevalue("use_token")
    operations = [
        lambda: len(storage.read(f"{s3}/a")),
        lambda: storage.stat(f"{s3}/a").size,
        lambda: storage.walk(s3)["a"].size,
    ]
    use_token("token-0")
    assert storage.read(f"{s3}/a") == b"text"
    for number, size in enumerate(operations):
        aws.expired_tokens.add(f"token-{number}")
        use_token(f"token-{number + 1}")
        assert size() == 4


def test_a_token_that_nobody_renews_fails_after_one_reconnection(s3, aws, use_token):
    use_token("old")
    aws.expired_tokens.add("old")
    with pytest.raises(StorageError, match=r"the credentials have expired.*ExpiredToken"):
        storage.read(f"{s3}/a")
    assert len(aws.requests) == 2


@pytest.mark.parametrize("operation", [storage.read, storage.stat, storage.walk])
@pytest.mark.parametrize("status", [400, 403])
def test_an_error_has_the_code_and_the_message_of_the_server(s3, aws, operation, status):
    aws.error = status, "KMS.DisabledException", "The key arn:aws:kms:key/1 is disabled."
    with pytest.raises(StorageError, match=r"KMS.DisabledException: The key arn:aws:kms:key/1 is"):
        operation(f"{s3}/a")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("dummy-secret", "dummy-secret"),
        ("https://example.test/a?sig=s3cret", "s3cret"),
        ("Credential=someone/20260101, Signature=abc123", "abc123"),
        ("ASIA" + "X" * 16, "X" * 16),
        ("Token1/" * 20, "Token1"),
        ("\x9b2J", "\x9b"),
    ],
)
def test_a_secret_that_the_server_repeats_stays_out_of_the_error(s3, aws, text, secret):
    aws.error = 400, "InvalidArgument", f"Cannot use {text} here"
    with pytest.raises(StorageError, match=r"InvalidArgument: Cannot use .* here") as raised:
        storage.read(f"{s3}/a")
    assert secret not in str(raised.value)
