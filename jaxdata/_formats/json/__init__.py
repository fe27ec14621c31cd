"""JSON objects as fields: `parsing` reads them, `survey` types them, `columns` makes arrays."""
