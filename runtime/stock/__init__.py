"""Any other transformers model, as it is, over our paged attention and linears."""
