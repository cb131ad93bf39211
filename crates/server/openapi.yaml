openapi: 3.1.0
info:
  title: tokenmill
  description: >-
    OpenAI's and Anthropic's protocols, in vLLM's dialect. In a request, null means absent. A field that is not listed is
    refused, or named in the reply's x-tokenmill-ignored-fields header.
security: [{}, {bearer: []}, {key: []}]
paths:
  /v1/completions:
    post:
      summary: Continue prompts
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Completion"}}}}
      responses: &generated
        "200":
          description: The reply, or with stream its events
          content: {application/json: {schema: {type: object, required: [id, model, usage]}}, text/event-stream: {}}
        default: &error
          description: A refusal. A 429 or 503 has a Retry-After header
          content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
  /v1/chat/completions:
    post:
      summary: Answer a conversation
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Chat"}}}}
      responses: *generated
  /v1/responses:
    post:
      summary: Answer a conversation in the Responses API, which stores nothing here
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Response"}}}}
      responses: *generated
  /v1/messages:
    post:
      summary: Answer a conversation in Anthropic's API
      requestBody:
        required: true
        content:
          application/json:
            schema:
              allOf:
                - $ref: "#/components/schemas/Messages"
                - $ref: "#/components/schemas/Sampling"
                - required: [max_tokens]
                  properties: {max_tokens: {type: integer, minimum: 0}, stop_sequences: &strings {type: array, items: {type: string}}}
      responses: *generated
  /v1/messages/count_tokens:
    post:
      summary: Count a conversation's tokens
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Messages"}}}}
      responses: &object
        "200": {description: The answer, content: {application/json: {schema: {type: object}}}}
        default: *error
  /v1/embeddings:
    post:
      summary: Embed texts
      requestBody: &inputs {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Inputs"}}}}
      responses: *object
  /classify: {post: {summary: Score a classifier's labels for texts, requestBody: *inputs, responses: *object}}
  /score: &score
    post:
      summary: Score pairs of texts
      requestBody:
        required: true
        content:
          application/json:
            schema:
              allOf:
                - $ref: "#/components/schemas/Pooling"
                - required: [text_1, text_2]
                  properties: {text_1: &texts {anyOf: [{type: string}, *strings]}, text_2: *texts}
      responses: *object
  /v1/score: *score
  /v1/rerank: &rerank
    post:
      summary: Rank documents for a query
      requestBody:
        required: true
        content:
          application/json:
            schema:
              allOf:
                - $ref: "#/components/schemas/Pooling"
                - required: [query, documents]
                  properties: {query: {type: string}, documents: *strings, top_n: {type: integer, minimum: 0}, return_documents: {type: boolean}}
      responses: *object
  /v2/rerank: *rerank
  /rerank: *rerank
  /v1/models: {get: {summary: List the model's names and its adapters, responses: *object}}
  /v1/models/{name}:
    get: {summary: Describe one of them, parameters: [{name: name, in: path, required: true, schema: {type: string}}], responses: *object}
  /tokenize:
    post:
      summary: Tokenize a prompt or a conversation
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties: {return_token_strs: {type: boolean}, add_special_tokens: {type: boolean}}
              anyOf: [{required: [prompt], properties: {prompt: {type: string}}}, {$ref: "#/components/schemas/Conversation"}]
      responses: *object
  /detokenize:
    post:
      summary: Turn tokens into text
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [tokens], properties: {tokens: &ids {type: array, items: {type: integer, minimum: 0}}}}
      responses: *object
  /tokenizer_info: {get: {summary: The tokenizer's special tokens and settings and the chat template, responses: *object}}
  /health: &health
    get: {summary: Whether the engine is taking steps and the server is not draining, security: [], responses: {"200": {description: It is}, default: *error}}
  /ping: *health
  /version: {get: {summary: The version, responses: *object}}
  /load: {get: {summary: The number of open requests, responses: *object}}
  /stats: {get: {summary: The memory plan and the present load, responses: *object}}
  /metrics:
    get: {summary: Prometheus metrics, security: [], responses: {"200": {description: The metrics, content: {application/openmetrics-text: {}}}}}
components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
    key: {type: apiKey, in: header, name: x-api-key}
  schemas:
    Error:
      type: object
      required: [error]
      properties: {error: {type: object, required: [message, type], properties: {message: {type: string}, type: {type: string}}}}
    Pooling:
      type: object
      properties:
        truncate_prompt_tokens: {type: integer, minimum: -1}
        truncation_side: {enum: [left, right]}
        add_special_tokens: {type: boolean}
        use_activation: {type: boolean}
        instruction: {type: string, description: For a score template}
        chat_template_kwargs: {type: object}
        priority: {type: integer}
    Inputs:
      allOf:
        - $ref: "#/components/schemas/Pooling"
        - required: [input]
          properties:
            input: {anyOf: [{type: string}, *strings, *ids, {type: array, items: *ids}]}
            dimensions: {type: integer, minimum: 1, description: Only for a Matryoshka model}
            encoding_format: {enum: [float, base64]}
    Sampling:
      type: object
      properties:
        model: {type: string, description: One of the model's names or an adapter's}
        stream: {type: boolean}
        temperature: {type: number, minimum: 0, maximum: 2}
        top_p: {type: number, exclusiveMinimum: 0, maximum: 1}
        top_k: {type: integer, minimum: -1}
        min_p: {type: number, minimum: 0, maximum: 1}
        repetition_penalty: {type: number, exclusiveMinimum: 0, maximum: 1000000}
        frequency_penalty: {type: number, minimum: -2, maximum: 2}
        presence_penalty: {type: number, minimum: -2, maximum: 2}
        seed: {type: integer, format: int64}
        priority: {type: integer, format: int64, description: The lowest goes first under --scheduling-policy priority}
        cache_salt: {type: string, maxLength: 1024}
        request_id: {type: string, maxLength: 256}
    Choices:
      allOf: [{$ref: "#/components/schemas/Sampling"}]
      properties:
        n: {type: integer, minimum: 1, maximum: 16384}
        max_tokens: {type: integer, minimum: 0}
        max_completion_tokens: {type: integer, minimum: 0}
        min_tokens: {type: integer, minimum: 0}
        stop: {anyOf: [{type: string}, *strings]}
        stop_token_ids: *ids
        allowed_token_ids: *ids
        logit_bias: {type: object, propertyNames: {pattern: "^[0-9]+$"}, additionalProperties: {type: number, minimum: -100, maximum: 100}}
        ignore_eos: {type: boolean}
        include_stop_str_in_output: {type: boolean}
        skip_special_tokens: {type: boolean}
        add_special_tokens: {type: boolean}
        truncate_prompt_tokens: {type: integer, minimum: -1}
        truncation_side: {enum: [left, right]}
        echo: {type: boolean}
        prompt_logprobs: {type: integer, minimum: 0}
        return_token_ids: {type: boolean}
        return_tokens_as_token_ids: {type: boolean}
        stream_options: {type: object, properties: {include_usage: {type: boolean}, continuous_usage_stats: {type: boolean}}}
        response_format:
          type: object
          required: [type]
          properties:
            type: {enum: [text, json_object, json_schema]}
            json_schema: {type: object, required: [schema], properties: {name: {type: string}, strict: {type: boolean}, schema: {type: object}}}
        structured_outputs:
          type: object
          properties:
            json: &schema {type: [object, string]}
            json_object: {type: boolean}
            regex: {type: string}
            choice: *strings
            grammar: {type: string, description: GBNF or Lark}
            whitespace_pattern: {type: string}
            disable_any_whitespace: {type: boolean}
        guided_json: *schema
        guided_regex: {type: string}
        guided_choice: *strings
        guided_grammar: {type: string}
    Completion:
      allOf: [{$ref: "#/components/schemas/Choices"}]
      required: [prompt]
      properties:
        prompt: {anyOf: [{type: string}, *ids, {type: array, items: {anyOf: [{type: string}, *ids]}}]}
        logprobs: {type: integer, minimum: 0}
    Function:
      type: object
      required: [name]
      properties: {name: &name {type: string, pattern: "^[A-Za-z0-9_.-]{1,128}$"}, description: {type: string}, parameters: {type: object}, strict: {type: boolean}}
    Conversation:
      type: object
      required: [messages]
      properties:
        messages:
          type: array
          minItems: 1
          items:
            type: object
            required: [role]
            properties:
              role: {type: string, examples: [user]}
              content:
                anyOf:
                  - type: string
                  - type: array
                    items:
                      type: object
                      required: [type]
                      properties: {type: {enum: [text, image_url]}, text: {type: string}, image_url: {type: object, properties: {url: {type: string}}}}
              reasoning: {type: string}
              tool_call_id: {type: string}
              tool_calls:
                type: array
                items:
                  type: object
                  properties: {id: {type: string}, function: {type: object, properties: {name: {type: string}, arguments: {type: string}}}}
        tools:
          type: array
          maxItems: 1024
          items: &function
            type: object
            required: [function]
            properties: {type: {const: function}, function: {$ref: "#/components/schemas/Function"}}
        tool_choice: {anyOf: [&choice {enum: [none, auto, required]}, *function]}
        parallel_tool_calls: {type: boolean}
        documents: {type: array, items: {type: object}}
        add_generation_prompt: {type: boolean}
        continue_final_message: {type: boolean}
        chat_template_kwargs: {type: object}
        mm_processor_kwargs: {type: object}
        reasoning_effort: {type: string}
    Chat:
      allOf: [{$ref: "#/components/schemas/Choices"}, {$ref: "#/components/schemas/Conversation"}]
      properties:
        logprobs: {type: boolean}
        top_logprobs: {type: integer, minimum: 0}
        include_reasoning: {type: boolean}
        thinking_token_budget: {type: integer, minimum: -1}
    Response:
      allOf: [{$ref: "#/components/schemas/Sampling"}]
      required: [input]
      properties:
        input:
          anyOf:
            - type: string
            - type: array
              items:
                type: object
                properties:
                  type: {enum: [message, reasoning, function_call, function_call_output]}
                  role: {type: string}
                  content: &content {type: [string, array], items: {type: object}}
                  call_id: {type: string}
                  name: {type: string}
                  arguments: {type: string}
                  output: *content
        instructions: {type: string}
        max_output_tokens: {type: integer, minimum: 0}
        metadata: {type: object}
        tools: {type: array, items: {$ref: "#/components/schemas/Function"}}
        tool_choice: {anyOf: [*choice, {type: object, required: [type, name], properties: {type: {const: function}, name: *name}}]}
        parallel_tool_calls: {type: boolean}
        reasoning: {type: object, properties: {effort: {type: string}}}
        text:
          type: object
          properties: {format: {type: object, required: [type], properties: {type: {enum: [text, json_object, json_schema]}, schema: {type: object}}}}
    Messages:
      type: object
      required: [messages]
      properties:
        model: {type: string}
        system: &blocks
          type: [string, array]
          items:
            type: object
            required: [type]
            properties:
              type: {enum: [text, image, thinking, tool_use, tool_result]}
              text: {type: string}
              source: {type: object, properties: {url: {type: string}, media_type: {type: string}, data: {type: string}}}
              thinking: {type: string}
              id: {type: string}
              name: {type: string}
              input: {type: object}
              tool_use_id: {type: string}
              content: *content
              is_error: {type: boolean}
        messages:
          type: array
          minItems: 1
          items: {type: object, required: [role, content], properties: {role: {enum: [user, assistant]}, content: *blocks}}
        tools:
          type: array
          items: {type: object, required: [name, input_schema], properties: {name: *name, description: {type: string}, input_schema: {type: object}, strict: {type: boolean}}}
        tool_choice: {type: object, properties: {type: {enum: [auto, any, tool, none]}, name: *name, disable_parallel_tool_use: {type: boolean}}}
        thinking: {type: object, required: [type], properties: {type: {enum: [enabled, adaptive, disabled]}, budget_tokens: {type: integer, minimum: 0}}}
        output_config: {type: object, properties: {effort: {type: string}, format: {type: object, properties: {schema: {type: object}}}}}
