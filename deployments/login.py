"""The password of `serve`, and the link that logs a browser in with it.

The link has the password in its fragment, which a browser sends to no server and so to no log.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from tokenmill.deployments import new_password
from tokenmill.errors import StorageError
from tokenmill.web.guard import has_password, set_cookie

_FILE = "tokenmill-password"
_PATH = "/tokenmill-login"
# Both of Prefect's UIs keep their login under this key of localStorage.
_PAGE = """<!doctype html>
<meta charset="utf-8"><title>tokenmill</title><p>Logging in…</p>
<script>
async function logIn() {
  const login = btoa(unescape(location.hash.slice(1)));
  history.replaceState(null, "", location.pathname);
  const headers = {Authorization: `Basic ${login}`};
  if ((await fetch(location.pathname, {method: "POST", headers})).ok) {
    localStorage.setItem("prefect-password", login);
    location.replace("./");
  } else {
    document.querySelector("p").textContent =
      "This link does not have the server's password. Open the one that tokenmill serve printed.";
  }
}
onhashchange = logIn;
logIn();
</script>
"""


def stored_password(home: Path) -> str:
    """Returns the password that is kept in Prefect's folder, so that a restart logs nobody out.

    A new one is made if there is none, or if other users could have read it.
    """
    path = home / _FILE
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            with suppress(FileNotFoundError):
                found = path.stat()
                is_private = found.st_uid == os.geteuid() and not found.st_mode & 0o077
                if is_private and (password := path.read_text(errors="replace").strip()):
                    return password
            with tempfile.NamedTemporaryFile("w", dir=home, delete=False) as draft:  # Mode 600.
                draft.write(password := new_password())
            os.replace(draft.name, path)
            return password
    except OSError as error:
        raise StorageError(
            f"Cannot keep the server's password in {path}: {error.strerror}. Make that folder "
            "writable, or set PREFECT_HOME to another."
        ) from None


def login_link(address: str, password: str) -> str:
    return f"{address}{_PATH}#{quote(password, safe=':')}"


def login_route(password: str) -> Route:
    def log_in(request: Request) -> Response:
        if request.method != "POST":
            return HTMLResponse(_PAGE, headers={"Cache-Control": "no-store"})
        if not has_password(request, password):
            return Response(status_code=403)
        response = Response(status_code=204)
        set_cookie(response, password)  # It opens the explorer.
        return response

    return Route(_PATH, log_in, methods=["GET", "POST"])
