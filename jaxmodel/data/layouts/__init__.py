"""From a record's columns to a text or a conversation, whatever file format held the record."""
