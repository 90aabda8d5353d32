"""What the frameworks' converters share."""
