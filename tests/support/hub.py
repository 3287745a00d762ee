"""A server that answers as the Hugging Face Hub does, with its paging, limits and refusals."""

import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

from support.web import Files, reply

_REPOSITORY = r"(?P<name>[^/]+/[^/]+)"
_API = re.compile(
    rf"/api/(?P<kind>\w+)/{_REPOSITORY}(/(?P<call>\w+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)
_DOWNLOAD = re.compile(rf"(/datasets)?/{_REPOSITORY}/resolve/.*")


class Hub(Files):
    """The real Hub has pages of 1,000 entries, and names at most 100,000 files as `siblings`."""

    PAGE, MAX_SIBLINGS, TOKEN = 50, 4, "hf_reader"

    def __init__(self):
        super().__init__()
        self.commits = {}
        self.gated, self.private = set(), set()
        self.limited = []  # Each of the next requests whose path holds one of these gets a 429.

    def commit(self, name, files, card=None, revision="main", kind="datasets"):
        sha = hashlib.sha1(repr((name, sorted(files.items()), card)).encode()).hexdigest()
        entries = {}
        for path, data in {".gitattributes": b"*", "README.md": b"# A card", **files}.items():
            digest, blob = hashlib.sha256(data).hexdigest(), hashlib.sha1(data).hexdigest()
            entries[path] = {"type": "file", "path": path, "size": len(data), "oid": blob}
            if path.endswith(".parquet"):
                entries[path]["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
            for folder in (path[: slash.start()] for slash in re.finditer("/", path)):
                entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": sha}
            prefix = "/datasets" if kind == "datasets" else ""
            self.redirects[f"{prefix}/{name}/resolve/{sha}/{path}"] = (
                f"/cdn/{digest}?signature=s3cret"
            )
            self.files[f"/cdn/{digest}"] = data
        for alias in (revision, sha):
            self.commits[kind, name, alias] = sha, card, entries
        self.commits.setdefault((kind, name, "main"), (sha, card, entries))  # It always has one.
        return sha

    def api_calls(self):
        return [unquote(path) for _, path, _ in self.requests if path.startswith("/api/")]

    def respond(self, request):
        url = urlsplit(request.path)
        if self.limited and self.limited[0] in url.path:
            self.limited.pop(0)
            return reply(request, 429, headers={"RateLimit": '"api";r=0;t=41'})
        call, download = _API.fullmatch(url.path), _DOWNLOAD.fullmatch(url.path)
        if not (call or download):
            return super().respond(request)
        name, token = (call or download)["name"], request.headers["Authorization"]
        may_read = token == f"Bearer {self.TOKEN}"
        exists = any(name == known for _, known, _ in self.commits)
        if not exists or (name in self.private and not may_read):
            return _refuse(request, 404, "RepoNotFound") if token else reply(request, 401)
        if call:
            return self._answer(request, call, parse_qs(url.query))
        if name in self.gated and not may_read:
            return _refuse(request, 403 if token else 401, "GatedRepo")
        return super().respond(request)

    def _answer(self, request, call, query):
        key = call["kind"], call["name"], unquote(call["revision"] or "main")
        if key not in self.commits:
            return _refuse(request, 404, "RevisionNotFound")
        sha, card, entries = self.commits[key]
        if call["call"] == "tree":
            return self._list(request, entries, unquote(call["path"]), query)
        files = [path for path, entry in entries.items() if entry["type"] == "file"]
        siblings = [{"rfilename": path} for path in files[: self.MAX_SIBLINGS]]
        info = {"id": call["name"], "sha": sha, "siblings": siblings, "cardData": card}
        return reply(request, 200, json.dumps(info).encode())

    def _list(self, request, entries, folder, query):
        if folder and entries.get(folder, {}).get("type") != "directory":
            return _refuse(request, 404, "EntryNotFound")
        recursive = query.get("recursive", ["false"])[0].lower()
        below = re.escape(folder and f"{folder}/") + (".+" if recursive == "true" else "[^/]+")
        found = [entries[path] for path in sorted(entries) if re.fullmatch(below, path)]
        start = int(query.get("cursor", [0])[0])
        stop, headers = start + self.PAGE, {}
        if stop < len(found):
            following = f"{self.url}{urlsplit(request.path).path}?recursive={recursive}"
            headers["Link"] = f'<{following}&cursor={stop}>; rel="next"'
        return reply(request, 200, json.dumps(found[start:stop]).encode(), headers)


def _refuse(request, status, code):
    return reply(request, status, b"{}", {"X-Error-Code": code})
