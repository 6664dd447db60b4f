"""Judge speculation: is it right, and does it pay?"""
