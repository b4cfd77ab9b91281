"""The Flask example's page, in a real browser."""

import os
import sys
from pathlib import Path

import pytest
from programs import need
from selenium import webdriver
from support import eventually, free_port

ROOT = Path(__file__).parents[2]
QUIET = "gpu quic background-networking component-update sync"


@pytest.fixture
def visit(stack):
    def visit(url, name):
        options = webdriver.ChromeOptions()
        options.binary_location = need("chromium")
        flags = ["--headless", "--no-first-run", "--window-size=800,500"]
        flags += [f"--disable-{feature}" for feature in QUIET.split()] + ["--no-sandbox"] * (os.getuid() == 0)
        for flag in flags:
            options.add_argument(flag)
        browser = stack.enter_context(
            webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver")))
        )
        browser.get(url)
        browser.find_element("name", "name").send_keys(name + "\n")
        eventually(lambda: browser.find_elements("id", "words"))
        return browser

    return visit


def lines(browser):
    return browser.execute_script(
        "return [...document.querySelectorAll('li')].map(li => [...li.childNodes].map(n => n.textContent))"
    )


def test_two_visitors_through_an_outage(programs, visit, new_link):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "flask",
        "--app",
        ROOT / "examples/flask_chat/app.py",
        "run",
        "--port",
        port,
    ]
    link = new_link(programs.serving(programs.start(*command), port).url)
    first, second = visit(link.url, "first"), visit(link.url, "<i>second</i>")
    markup = "<img src=x onerror=document.title=1> & ü"
    first.find_element("id", "words").send_keys("Hello\n")
    eventually(lambda: lines(second))
    link.refuse()
    second.find_element("id", "words").send_keys(f"{markup}\nStill there?\n")
    eventually(lambda: second.find_element("id", "status").text)
    link.restore()
    expected = [["first", "Hello"], ["<i>second</i>", markup], ["<i>second</i>", "Still there?"]]
    eventually(lambda: lines(first) == lines(second) == expected)
    assert first.title == "Chat" and not first.find_elements("css selector", "img, i")
    (ROOT / "build").mkdir(exist_ok=True)
    first.save_screenshot(ROOT / "build/chat.png")
