import pytest


@pytest.fixture
def table(tmp_path):
    """A table's config, with each split that is given as text saved to a file."""

    def config(target="label", **options):
        for split in {"train", "validation", "predict"} & options.keys():
            (tmp_path / f"{split}.csv").write_text(options[split], encoding="utf-8")
            options[split] = tmp_path / f"{split}.csv"
        return {"type": "table", "target": target, **options}

    return config
