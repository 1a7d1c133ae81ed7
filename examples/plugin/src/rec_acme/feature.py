"""The domain of an e-mail address."""

import pyarrow as pa
import pyarrow.compute as pc

import rec


class EmailDomain(rec.BaseFeature):
    """What follows the last `@`, in lower case. A value without one counts as missing."""

    class Config(rec.OneInputOptions, rec.IdOptions):
        """Takes any of the bucketizers for ids."""

    @property
    def inputs(self):
        return [self.config.input]

    def compute(self, cells):
        addresses = rec.as_text(cells.values).to_arrow().cast(pa.large_string())
        domains = pc.struct_field(pc.extract_regex(pc.utf8_lower(addresses), "@(?P<domain>[^@]+)$"), 0)
        found = domains.is_valid().to_numpy(zero_copy_only=False)
        return rec.Ragged(rec.Text.from_arrow(domains), cells.lengths).keep(found)
