"""A client for each service. They take and give the library's values, and raise its errors."""
