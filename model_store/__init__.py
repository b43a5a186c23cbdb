"""The bundled models. This file lets the package carry them; see TERMS.md for their terms."""
