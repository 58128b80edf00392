"""Registered models' files, kept in the database itself.

With a bare database as the store, artifacts lie in the checkout of whichever job wrote them, and
the next job could not fetch the champion.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sql

from fitgap.results import StudyResults
from fitgap.tracking.address import tracking_uri

FILES = sql.Table(
    "fitgap_models",
    sql.MetaData(),
    sql.Column("run_id", sql.String(32), primary_key=True),
    # The length only tells MySQL to take more than 64 kB.
    sql.Column("zip", sql.LargeBinary(2**31 - 1), nullable=False),
)


@contextmanager
def _database() -> Iterator[sql.Connection]:
    with sql.create_engine(tracking_uri(), poolclass=sql.NullPool).begin() as database:
        yield database


def keep(run_id: str, study: StudyResults) -> None:
    with tempfile.TemporaryDirectory() as folder, _database() as database:
        study.export_model(exported := Path(folder, "study"))
        packed = Path(shutil.make_archive(str(exported), "zip", exported)).read_bytes()
        FILES.create(database, checkfirst=True)
        database.execute(FILES.delete().where(FILES.c.run_id == run_id))
        database.execute(FILES.insert().values(run_id=run_id, zip=packed))


def fetch(run_id: str, folder: Path) -> Path | None:
    """The study's folder. None if the database does not hold it."""
    with _database() as database:
        if not sql.inspect(database).has_table(FILES.name):
            return None
        packed = database.scalar(sql.select(FILES.c.zip).where(FILES.c.run_id == run_id))
    if packed is None:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "study.zip").write_bytes(packed)
    shutil.unpack_archive(folder / "study.zip", folder / "study")
    return folder / "study"
