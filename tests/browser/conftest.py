"""One headless browser of each kind for all the tests that a process runs. They reach only loopback."""

import copy
import os
from urllib.parse import urlsplit

import pytest
from marionette import Firefox
from programs import need
from support import PATIENCE, eventually

FLAGS = [
    "--headless",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP insecure.test 127.0.0.1, MAP * ~NOTFOUND,"
    " EXCLUDE 127.0.0.1, EXCLUDE localhost",
    *(f"--disable-{each}" for each in ("gpu", "quic", "background-networking", "component-update", "sync")),
    "--disable-dev-shm-usage",  # a container's is small
]


def start_chromium(blocks_site_data=False):
    webdriver = pytest.importorskip("selenium.webdriver", reason="selenium is not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    for flag in FLAGS:
        options.add_argument(flag)
    if os.getuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    if blocks_site_data:
        options.add_experimental_option("prefs", {"profile.default_content_setting_values.cookies": 2})
    driver = webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver")))
    driver.set_page_load_timeout(PATIENCE)
    driver.set_script_timeout(PATIENCE)
    return driver


@pytest.fixture(scope="session")
def chromium():
    with start_chromium() as driver:
        yield driver


@pytest.fixture(scope="session")
def firefox():
    with Firefox(need("firefox-esr")) as driver:
        yield driver


@pytest.fixture
def chromium_without_site_data():
    with start_chromium(blocks_site_data=True) as driver:
        yield driver


@pytest.fixture
def firefox_without_site_data():
    with Firefox(need("firefox-esr"), {"network.cookie.cookieBehavior": 2}) as driver:
        yield driver


@pytest.fixture
def browser(request):
    """Chromium, unless a test names another of the fixtures above as an indirect parameter."""
    return request.getfixturevalue(getattr(request, "param", "chromium"))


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

    def duplicate(self):
        """As a browser's own command does, `window.open` copies the tab's sessionStorage."""
        before = set(self._driver.window_handles)
        self.js("void (open(location.href).opener = null)")
        twin = copy.copy(self)
        (twin._handle,) = eventually(lambda: set(self._driver.window_handles) - before)
        return twin

    def texts(self, selector):
        return self.js("[...document.querySelectorAll(arguments[0])].map(each => each.textContent)", selector)

    def type(self, selector, keys):
        self.driver.find_element("css selector", selector).send_keys(keys)


@pytest.fixture
def new_tab(browser):
    first, origins = browser.window_handles[0], set()
    is_chromium = not isinstance(browser, Firefox)

    def new_tab(url):
        origin = f"http://{urlsplit(url).netloc.rpartition('@')[2]}"
        if origin not in origins and is_chromium:  # an earlier test's site may have had this port
            origins.add(origin)
            stored = {"origin": origin, "storageTypes": "local_storage"}
            browser.execute_cdp_cmd("Storage.clearDataForOrigin", stored)
        return Tab(browser, url)

    yield new_tab
    for handle in set(browser.window_handles) - {first}:
        browser.switch_to.window(handle)
        browser.close()
    browser.switch_to.window(first)
    if is_chromium:
        browser.execute_cdp_cmd("Network.clearBrowserCookies", {})
