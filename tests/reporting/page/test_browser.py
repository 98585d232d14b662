"""`report.html` as a user meets it."""

import socket

import pytest

POLICY = """<meta http-equiv="Content-Security-Policy" content="default-src 'none'">"""


@pytest.mark.parametrize("policy", ["", POLICY], ids=["made", "stopped by the page"])
def test_an_outside_request_is_noticed(browser, tmp_path, policy):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/style.css"
        (tmp_path / "page.html").write_text(f'{policy}<link rel="stylesheet" href="{url}">')
        browser.open(tmp_path / "page.html")
    assert any("127.0.0.1" in fault for fault in browser.faults)
    browser.faults.clear()
