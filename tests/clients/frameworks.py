"""One framework's tool loop and structured answer: python frameworks.py NAME URL."""

import sys

import pydantic

URL, KEY, MODEL = f"{sys.argv[2]}/v1", "none", "local"
ASK, NAME = "What is the weather in Oslo?", "Name Norway's capital."


class Place(pydantic.BaseModel):
    city: str


def weather(city: str) -> str:
    """Gives the weather.

    Args:
        city: Where.
    """
    return f"4 degrees in {city}"


def user(text):
    return [{"role": "user", "content": text}]


def with_agents():
    from agents import Agent, Runner, function_tool, set_default_openai_client, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    set_default_openai_client(AsyncOpenAI(base_url=URL, api_key=KEY), use_for_tracing=False)
    looped = Runner.run_sync(Agent("a", model=MODEL, tools=[function_tool(weather)]), ASK)
    return looped.final_output, Runner.run_sync(
        Agent("b", model=MODEL, output_type=Place), NAME
    ).final_output.city


def with_pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=URL, api_key=KEY))
    return Agent(model, tools=[weather]).run_sync(ASK).output, Agent(
        model, output_type=Place
    ).run_sync(NAME).output.city


def with_langgraph():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=URL, api_key=KEY, streaming=True)
    looped = create_agent(model, [weather]).invoke({"messages": user(ASK)})
    return looped["messages"][-1].content, model.with_structured_output(Place).invoke(NAME).city


def with_litellm():
    import litellm

    def reply(messages, **more):
        return (
            litellm.completion(f"openai/{MODEL}", messages, api_base=URL, api_key=KEY, **more)
            .choices[0]
            .message
        )

    tools = [
        {
            "type": "function",
            "function": {"name": "weather", "parameters": Place.model_json_schema()},
        }
    ]
    turn = reply(user(ASK), tools=tools)
    result = weather(Place.model_validate_json(turn.tool_calls[0].function.arguments).city)
    history = [
        *user(ASK),
        turn,
        {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": result},
    ]
    return reply(history, tools=tools).content, Place.model_validate_json(
        reply(user(NAME), response_format=Place).content
    ).city


def with_smolagents():
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel(MODEL, api_base=URL, api_key=KEY)
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "place", "schema": Place.model_json_schema()},
    }
    looped = ToolCallingAgent([tool(weather)], model, max_steps=3, verbosity_level=-1).run(ASK)
    return looped, Place.model_validate_json(
        model.generate(user(NAME), response_format=shape).content
    ).city


def with_instructor():
    """Its loop is a retry: the validator's complaint goes back as the call's result."""
    import instructor
    from openai import OpenAI

    class Report(pydantic.BaseModel):
        answer: str

        @pydantic.field_validator("answer")
        @classmethod
        def informed(cls, answer):
            assert "4" in answer, weather("Oslo")
            return answer

    create = instructor.from_openai(OpenAI(base_url=URL, api_key=KEY)).chat.completions.create
    looped = create(model=MODEL, messages=user(ASK), response_model=Report, max_retries=2)
    return looped.answer, create(model=MODEL, messages=user(NAME), response_model=Place).city


print(*globals()[f"with_{sys.argv[1]}"](), sep="\n")
