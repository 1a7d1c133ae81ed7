"""`fg_engine: pyfg`, for those who have Alibaba's wheel."""
