from contextlib import ExitStack

import httpx
import lxml.html
import pytest

from tokenmill.deployments.explorer import serving_explorer


class Page:
    def __init__(self, client, answer):
        self.client, self.answer, self.tree = client, answer, lxml.html.fromstring(answer.text)
        self.text = " ".join(self.tree.text_content().split())

    def all(self, path):
        return [" ".join(found.text_content().split()) for found in self.tree.xpath(path)]

    def part(self, id):
        return self.all(f"//*[@id='{id}']")[0]

    def number(self, id):
        return int(self.part(id).split()[0].replace(",", ""))

    def titles(self, within="main"):
        return self.all(f"//*[@id='{within}']//ul[contains(@class, 'documents')]/li/div/a")

    def click(self, text):
        link = self.tree.xpath("//main//a[normalize-space() = $text]", text=text)[0]
        return Page(self.client, self.client.get(link.get("href")).raise_for_status())

    def every_title(self):
        return self.titles() + (
            self.click("Next").every_title() if "Next" in self.all("//a") else []
        )


class Visitor:
    def __init__(self, client):
        self.client = client

    def __call__(self, path="", status=200, dataset="test", **query):
        path = path if path.startswith("/") else f"/datasets/{dataset}/current/{path}".rstrip("/")
        answer = self.client.get(path, params=query or None)
        assert answer.status_code == status, answer.text
        return Page(self.client, answer)

    def document(self, id, **query):
        return self("documents", within="name", q=id, **query).click(id)


@pytest.fixture(scope="module")
def explore():
    """Serves a store or a dataset, and gives a visitor who is logged in."""
    with ExitStack() as stack:

        def serve(*places):
            address = stack.enter_context(serving_explorer(list(map(str, places)), 0, "token"))
            client = httpx.Client(
                base_url=address, trust_env=False, follow_redirects=True, timeout=99
            )
            stack.enter_context(client).get("/?token=token")
            return Visitor(client)

        yield serve


@pytest.fixture(scope="module")
def visit(explore, explored):
    return explore(explored.store)
