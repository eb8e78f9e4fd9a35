"""From logits to the next token: processors, grammar masks, steering and sampling."""
