"""From the names of the inputs to chunks of records, which workers can convert apart."""
