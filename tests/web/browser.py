"""Reads and works the status page in a headless Firefox."""

from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from tests.support.tools import firefox
from tests.support.waiting import eventually

_OFFLINE = {
    "browser.region.network.url": "",
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.forceResolve": "127.0.0.1",  # whatever else it would call on
}
_VISIBLE_TEXTS = """[...document.querySelectorAll(arguments[0])]
    .map(each => each.closest('[hidden]') ? '' : each.textContent)"""
_OVERFLOWING = """[document.documentElement, ...document.querySelectorAll('.card, .node, td > div')]
    .filter(each => each.scrollWidth > each.clientWidth + 1
        || (each.parentElement && each.scrollHeight > each.clientHeight + 1))
    .map(each => `${each.tagName}.${each.className}`)"""


def running_firefox():
    browser, driver, environment = firefox()
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = str(browser), True
    options.add_argument("-headless")
    for name, value in (_OFFLINE | {"ui.useOverlayScrollbars": 1}).items():
        options.set_preference(name, value)
    # Only the browser's own context can change a preference while it runs.
    service = webdriver.FirefoxService(str(driver), service_args=["--allow-system-access"], env=environment)
    return webdriver.Firefox(options, service)


class Page:
    """The page redraws itself, so each look is one script, and keeps no element."""

    def __init__(self, driver):
        self.complaints = []
        self._driver = driver
        driver.script.add_console_message_handler(self.complaints.append)
        driver.script.add_javascript_error_handler(self.complaints.append)

    def reset(self):
        self.open("about:blank")
        self.prefer("light")
        self.resize(1280)
        self.complaints.clear()

    def open(self, url):
        self._driver.get(url)

    def evaluate(self, expression, *arguments):
        return self._driver.execute_script(f"return {expression}", *arguments)

    def texts(self, selector):
        return self.evaluate(_VISIBLE_TEXTS, selector)

    def shows(self, selector, texts):
        eventually(lambda: self.texts(selector) == texts)

    def shows_within(self, selector, text):
        eventually(lambda: any(text in each for each in self.texts(selector)))

    def box(self, selector):
        """Where the first such element is in the window."""
        return self.evaluate("document.querySelector(arguments[0]).getBoundingClientRect().toJSON()", selector)

    def overflowing(self):
        """The elements that are too small for what they hold, and so cut it or scroll."""
        return self.evaluate(_OVERFLOWING)

    def asked(self):
        return self.evaluate("performance.getEntriesByType('resource').map(each => each.name)")

    def click(self, xpath):
        found = "document.evaluate(arguments[0], document, null, XPathResult.FIRST_ORDERED_NODE_TYPE).singleNodeValue"
        self.evaluate(f"{found}.click()", xpath)

    def type(self, selector, text):
        field = self._driver.find_element(By.CSS_SELECTOR, selector)
        field.send_keys(Keys.BACKSPACE * len(field.get_property("value")) + text)

    def prefer(self, scheme):
        with self._driver.context("chrome"):
            name = "layout.css.prefers-color-scheme.content-override"
            self.evaluate("Services.prefs.setIntPref(...arguments)", name, ["dark", "light"].index(scheme))

    def resize(self, width, height=800):
        viewport = {"width": width, "height": height}
        self._driver.browsing_context.set_viewport(context=self._driver.current_window_handle, viewport=viewport)
