"""The real machine behind the interfaces of `agent.member.interfaces`: processes, files, SQL and the network."""
