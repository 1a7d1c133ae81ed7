"""Arrow columns as text, numbers and ragged arrays, and the kernels over them."""
