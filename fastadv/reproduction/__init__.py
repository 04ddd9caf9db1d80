"""The papers' tables and figures: experiments as data, and one runner."""
