"""One short module for each DVC stage. It reads its inputs, calls the library, and writes."""
