"""What the converters of several frameworks share."""
