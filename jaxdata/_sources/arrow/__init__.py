"""Sources over Arrow columns: Parquet files, Hugging Face datasets and tables in memory."""
