import re
import runpy
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support.api import CONFIG, serve_api
from trainshed_core.config.parsing import parse_config_text
from trainshed_core.schemas.cluster import Cluster

ROOT = Path(__file__).parents[2]


def shown_configs():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(r"```ya?ml\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        for number, block in enumerate(map(dedent, blocks)):
            if re.search(r"^(model|init_from|script):", block, re.MULTILINE):
                yield pytest.param(block, id=f"{page.name}-{number}")
    for file in sorted(ROOT.glob("examples/*/*.yaml")):
        yield pytest.param(file.read_text(encoding="utf-8"), id=f"{file.parent.name}-{file.name}")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with serve_api(tmp_path_factory.mktemp("home")) as served:
        served.scheduler.cluster = Cluster(ready=True, may_grow=True)
        yield served


def test_the_config_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/generate_config.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["Reference"]().render(), "run: python docs/generate_config.py"


@pytest.mark.parametrize("text", list(shown_configs()))
def test_a_config_that_is_shown_would_be_accepted(api, text):
    # The uploads and jobs that a page names are made up, so real ones take their place.
    ref = api.http.post("/v1/uploads", content=b"").json()["ref"]
    config = parse_config_text(re.sub(r"upload:[0-9a-f]+…?", ref, text).encode())
    if not config.keys() & {"script", "data", "epochs", "iterations", "init_from"}:
        config = CONFIG | config  # An excerpt, which must fit into a whole config.
    if init_from := config.get("init_from"):
        source = api.start()
        chosen = init_from.get("checkpoint")
        source.checkpoint(chosen if isinstance(chosen, int) else 0, best=True)
        init_from["job"] = source.id
    kind = "sweeps" if "sweep" in config else "jobs"
    response = api.http.post(f"/v1/{kind}?dry_run=true", json=config)
    assert response.status_code == 200, response.text
