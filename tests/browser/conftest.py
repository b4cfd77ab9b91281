"""One headless Chromium for all the tests that a process runs. It can reach nothing but loopback."""

import os
from urllib.parse import urlsplit

import pytest
from programs import need
from support import PATIENCE

FLAGS = [
    "--headless",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP insecure.test 127.0.0.1, MAP * ~NOTFOUND,"
    " EXCLUDE 127.0.0.1, EXCLUDE localhost",
    *(f"--disable-{each}" for each in ("gpu", "quic", "background-networking", "component-update", "sync")),
    "--disable-dev-shm-usage",  # a container's is small
]


@pytest.fixture(scope="session")
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver", reason="selenium is not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    for flag in FLAGS:
        options.add_argument(flag)
    if os.getuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    with webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver"))) as driver:
        driver.set_page_load_timeout(PATIENCE)
        driver.set_script_timeout(PATIENCE)
        yield driver


class Tab:
    def __init__(self, driver, url):
        self._driver = driver
        driver.switch_to.window(driver.window_handles[0])
        driver.switch_to.new_window("tab")
        self._handle = driver.current_window_handle
        driver.get(url)

    @property
    def driver(self):
        """The browser, with this tab in front."""
        self._driver.switch_to.window(self._handle)
        return self._driver

    def js(self, expression, *arguments):
        """The expression's value, awaited if it is a promise."""
        return self.driver.execute_script(f"return {expression}", *arguments)

    def texts(self, selector):
        return self.js("[...document.querySelectorAll(arguments[0])].map(each => each.textContent)", selector)

    def type(self, selector, keys):
        self.driver.find_element("css selector", selector).send_keys(keys)


@pytest.fixture
def new_tab(chromium):
    first, origins = chromium.window_handles[0], set()

    def new_tab(url):
        origin = f"http://{urlsplit(url).netloc}"
        if origin not in origins:  # an earlier test's site may have had this port
            origins.add(origin)
            stored = {"origin": origin, "storageTypes": "local_storage"}
            chromium.execute_cdp_cmd("Storage.clearDataForOrigin", stored)
        return Tab(chromium, url)

    yield new_tab
    for handle in set(chromium.window_handles) - {first}:
        chromium.switch_to.window(handle)
        chromium.close()
    chromium.switch_to.window(first)
    chromium.execute_cdp_cmd("Network.clearBrowserCookies", {})
