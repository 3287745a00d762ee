"""The commands that run a server or set one up: explore, serve and deploy."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.options import Store
from tokenmill.cli.output import say
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.deployments.deploy import DeployTarget
    from tokenmill.deployments.serve import Service

Recipes = Annotated[
    list[str] | None, Argument(metavar="[RECIPE]...", help="Recipe files to build every night.")
]
Cron = Annotated[
    str | None, Option(help="When to build, in UTC. Default: as before, else 0 2 * * *.")
]


def _targets(recipes: list[str] | None, store: str | None, local: bool) -> list["DeployTarget"]:
    from tokenmill.corpus.store import named_store, open_store
    from tokenmill.deployments.deploy import DeployTarget
    from tokenmill.recipe.files import load_recipe
    from tokenmill.storage import urls

    loaded = {urls.absolute(path): load_recipe(path) for path in recipes or ()}
    if len({recipe.name for recipe in loaded.values()}) < len(loaded):
        raise UsageError("Two of these recipes have the same name. Rename one.")
    for url, recipe in loaded.items():
        if not (local or named_store(store, recipe.store)):
            raise UsageError(f"{url} names no store. Give --store, or set TOKENMILL_STORE.")
    return [
        DeployTarget(recipe.name, url, open_store(store, recipe.store).url, bool(store))
        for url, recipe in loaded.items()
    ]


def explore(
    store: Annotated[
        str, Argument(metavar="STORE", help="A store or one dataset, in a folder or on S3.")
    ],
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="The port on 127.0.0.1. Default: 5200, or a free one."),
    ] = None,
) -> None:
    """Look at a store's datasets, documents and thresholds in a browser."""
    from tokenmill.deployments.explorer import explore

    explore(store, port, lambda link: say(f"The explorer is at {link}"))


def serve(
    recipes: Recipes = None,
    store: Store = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port of the UI, on 127.0.0.1.")] = 4200,
    cron: Cron = None,
) -> None:
    """Run the Prefect UI, a worker, the schedules and the explorer on this machine."""
    from tokenmill.deployments.serve import serve

    serve(_targets(recipes, store, local=True), store, port, cron, _say_ready)


def _say_ready(service: "Service") -> None:
    from tokenmill.deployments.login import login_link

    link, variables = service.address, f"PREFECT_API_URL={service.address}/api"
    if service.password:
        link = login_link(service.address, service.password)
        variables += f" PREFECT_API_AUTH_STRING={shlex.quote(service.password)}"
    else:
        say("To log in, use your PREFECT_SERVER_API_AUTH_STRING, as PREFECT_API_AUTH_STRING too.")
    say(f"Deployed {', '.join(service.deployments)}.")
    say(f"The Prefect UI is at {link}")
    say(f"Once you are logged in there, the explorer is at {service.explorer}")
    say(f"For the command line: export {variables}")


def deploy(recipes: Recipes = None, store: Store = None, cron: Cron = None) -> None:
    """Register the work pool and the deployments on the server at PREFECT_API_URL."""
    from tokenmill.deployments.deploy import deploy

    for name in deploy(_targets(recipes, store, local=False), cron):
        say(f"Deployed {name}")
