"""Many diagnoses: their configuration, running and storage, and the tables and figures made from them."""
