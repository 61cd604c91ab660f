"""The five services. Each decodes a request, calls the library, and encodes the answer."""
