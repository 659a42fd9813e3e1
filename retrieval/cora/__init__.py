"""CoRA and CoRA-M: choosing layers, fitting a basis, and the index that results."""
