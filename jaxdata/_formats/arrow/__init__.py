"""Arrow schemas to fields, and Arrow arrays to the columns of a batch."""
