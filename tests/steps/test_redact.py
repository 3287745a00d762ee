"""redact replaces the addresses that can lead to a person, wherever they stand, and no others."""

import pytest

from support.cleaning import results
from tokenmill.steps.redact import Redact, redacted

STEP = Redact.model_validate({"email": "<E>", "ip": "<I>"})
V6 = "2a02:810d:4b3f:ee94::7f3"


def in_a_document(text):
    return results({"redact": STEP.model_dump()}, [text])[0][0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ask mary.o'neil+news@mail.example.org.", "Ask <E>."),
        ("<josé.núñez@correo.example>, иван@почта.рф", "<<E>>, <E>"),
        ("请写信给li@example.cn谢谢", "请写信给<E>谢谢"),
        ("/unsubscribe?to=mary%2Bnews%40example.org&x=1", "/unsubscribe?to=<E>&x=1"),
        ("/find?q=write%20mary@example.org", "/find?q=write%20<E>"),
        (r'log("sent\nmary@example.org\t93.184.216.34")', r'log("sent\n<E>\t<I>")'),
        (r"CORP\mary@example.org and 100%mary@example.org", r"CORP\<E> and 100%<E>"),
        ("scp a mary@example.org:b", "scp a <E>:b"),
        (f"peer:{V6} [IPv6:{V6}] {V6}: reset", "peer:<I> [IPv6:<I>] <I>: reset"),
        (
            f"[{V6}]:443, {V6}:54321, {V6}:closed, {V6}%eth0",
            "[<I>]:443, <I>:54321, <I>:closed, <I>%eth0",
        ),
        ("2001:0db8:0000:0000:0000:ff00:0042:8329:443", "<I>:443"),
        ("::ffff:93.184.216.34, 93.184.216.34:80.", "<I>, <I>:80."),
        ("093.184.216.034 host_93.184.216.34_x", "<I> host_<I>_x"),
        ("ip.addr==93.184.216.34", "ip.addr==<I>"),
    ],
)
def test_an_address_is_replaced(text, expected):
    assert in_a_document(text) == redacted(text, [STEP]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "listen 0.0.0.0, 127.0.1.1, 192.168.1.20/255.255.254.0",
        "172.20.0.3, 169.254.0.9, 224.0.0.251",
        "route 128.0.0.0, 999.1.1.1, 1.2.3.4.5",
        "::1 fe80::1ff:fe23:4567:890a fd12:3456:789a::1 ff02::1:2 2001:db8::/32",
        "a[1::2], a[2000::2], Face::add, 2024:12:31, 00:1a:2b:3c:4d:5e",
        'Version="4.7.2.1", v1.2.3.4, version 2.6.32.71, opencv==4.5.1.48, Chrome/99.0.48.51',
        "git clone git@example.org:team/mill.git; icon@3x.webp; getty@tty1.service",
        "y = x@self.weight; npm i left-pad@1.3.0",
    ],
)
def test_what_leads_to_nobody_stays(text):
    assert in_a_document(text) == text
