import shutil
from pathlib import Path
from zipfile import ZipFile

from tests.support import ROOT, finished, python


def test_a_wheel_holds_every_file_of_the_package():
    """An editable install would hide a template or `py.typed` that was left out."""
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, name)
    caches = shutil.ignore_patterns("__pycache__", ".*")
    package = Path(shutil.copytree(ROOT / "lightning_ood", "lightning_ood", ignore=caches))
    files = {path.as_posix() for path in package.rglob("*") if path.is_file()}
    assert {"lightning_ood/py.typed", "lightning_ood/report/page.html"} <= files
    finished(python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"))
    with ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
