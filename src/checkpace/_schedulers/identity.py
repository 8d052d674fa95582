"""Which job a row belongs to, whose it is, and where it ran."""

from collections.abc import Mapping

import polars as pl

from checkpace._tables.cells import Cells
from checkpace._tables.table import Table

_STEP = r"^\d[\d_+]*\.(batch|extern|interactive|TBD|\d+(\+\d+)?|\w*\+)$"


class Identity:
    def __init__(self, table: Table, fields: Mapping[str, str], *, several_logs: bool) -> None:
        self.names: list[pl.DataFrame] = []
        """The parts of `History.names`."""
        self._table = table
        self._fields = fields
        self._several_logs = several_logs
        self._has_jobs = False
        self._plain_ids = False
        """Whether this batch's ids are all numbers, which spares searching them."""

    def without_steps(self, batch: pl.DataFrame) -> pl.DataFrame:
        field = "raw_id" if "raw_id" in self._fields else "id"
        if field not in self._fields and self._table.from_slurm and "name" in self._fields:
            names = Cells.of(self._table, batch, self._fields["name"])
            names.refuse_texts(
                pl.Series(["batch", "extern"]),
                "marks a step, which only its id tells from a job. Export JobID, or use sacct -X.",
            )
        if field not in self._fields or batch[self._fields[field]].dtype != pl.String:
            return batch
        cells = Cells.of(self._table, batch, self._fields[field])
        self._plain_ids = (
            field == "id" and not cells.values.cast(pl.Int64, strict=False).has_nulls()
        )
        if self._plain_ids:
            self._has_jobs = True
            return batch
        step = cells.values.str.contains(".", literal=True)
        if not self._table.from_slurm and not cells.values.str.contains(r"^[\d_]+\.batch$").any():
            return batch
        if not self._has_jobs and step.any():
            cells.refuse(
                cells.values.str.contains(r"(?i)^\d\.\d+e[+-]?\d"),
                "was rounded by a spreadsheet, so jobs cannot be told apart. Export it again.",
            )
            # A step follows its job, so these are whole numbers that passed through a float.
            if cells.values.str.ends_with(".0").all():
                return batch
        self._has_jobs = True
        if step.any():
            step = cells.values.str.contains(_STEP)
        cut = cells.values.str.ends_with("+") & ~step
        if cut.any():
            cells.refuse(
                cut & ~cells.values.str.contains("[", literal=True),
                "is cut short, so jobs cannot be told from their steps. Export it with sacct -P.",
            )
        return self._table.without(batch, step, "is a step of a job")

    def columns(self, batch: pl.DataFrame, crashed: pl.Series) -> list[pl.Series]:
        """Texts as hashes and categories, which keeps ten million rows small."""
        text = {
            field: batch[self._fields[field]].cast(pl.String)
            for field in ("id", "raw_id", "cluster", "nodelist", "user", "name")
            if field in self._fields
        }
        for field in text.keys() & {"id", "raw_id"}:
            if text[field].head(1).str.ends_with(".0").any():
                text[field] = text[field].str.strip_suffix(".0")
        kept = [_categories(text[f]).alias(f) for f in ("cluster", "nodelist") if f in text]
        if (
            "id" in text
            and self._table.from_slurm
            and not self._plain_ids
            and text["id"].str.contains("+", literal=True).any()
        ):
            if "raw_id" in text:
                text["id"] = text["raw_id"].zip_with(text["id"].str.ends_with("+"), text["id"])
            part = text["id"].str.extract(r"\+(\d+)$").cast(pl.UInt8, strict=False)
            text["id"] = text["id"].str.replace(r"\+\d+$", "")
        else:
            part = pl.repeat(None, len(batch), dtype=pl.UInt8, eager=True)
        if "raw_id" in text and ("id" not in text or self._several_logs):
            kept.append(_hashed(text["raw_id"]).alias("raw_job"))
        if "id" in text or "raw_id" in text:
            kept += [
                _hashed(text.get("id", text.get("raw_id", part))).alias("job"),
                part.alias("part"),
            ]
        for field in ("user", "name"):
            if field in text:
                keys = text[field].hash().cast(pl.UInt32, wrap_numerical=True)
                kept.append(keys.alias(field))
                named = text[field].gather(crashed).cast(pl.Categorical)
                self.names.append(pl.DataFrame({"key": keys.gather(crashed), "text": named}))
        return kept


def _categories(text: pl.Series) -> pl.Series:
    if len(text) and text[0] == text[-1] and text.eq_missing(text[0]).all():
        return text.head(1).cast(pl.Categorical).new_from_index(0, len(text))
    return text.cast(pl.Categorical)


def _hashed(ids: pl.Series) -> pl.Series:
    return ids.hash().set(ids.is_null(), None) if ids.has_nulls() else ids.hash()
