"""What an operator looks at: health checks, Prometheus metrics and the web page's engine view.

Nothing here changes a request or keeps anybody's text. The package may import `service` and what
lies below it. Of the rest of the server it imports only `json_text`.
"""
