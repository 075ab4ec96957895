import pytest

from matinee.config.addresses import redact_passwords


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("redis://:secret@host:6379/0", "redis://host:6379/0"),
        ("rediss://user:se@cr/et@host", "rediss://user@host"),
        ("--redis=redis://:open sesame@host", "--redis=redis://host"),
        ("unix:///redis.sock?password=secret&db=1", "unix:///redis.sock?db=1"),
        ("rediss://host?db=1&ssl_password=secret", "rediss://host?db=1&"),
        ("Redis at redis://host:6379: refused", "Redis at redis://host:6379: refused"),
        ("see http://host:80/page, or write to a@b", "see http://host:80/page, or write to a@b"),
    ],
)
def test_only_the_password_is_redacted(text, expected):
    assert redact_passwords(text) == expected
