"""The contract that the client, the service and the workers share."""
