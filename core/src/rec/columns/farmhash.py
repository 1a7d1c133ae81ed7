"""The former home of `rec.columns.hashes`."""

from rec.columns.hashes import farm_into_buckets as farm_into_buckets
