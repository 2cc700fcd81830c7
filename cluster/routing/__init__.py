"""Which attention worker gets a request, and what becomes of it when that worker is lost."""
