"""Networks, and the policies that select actions with them."""
