// What an empty page offers to try. An encoder-decoder model takes a task, not a beginning.

const example = (title, values) => ({ title, values });
const choice = (title, context, ...answers) =>
  example(title, { context, continuations: answers.join("\n") });

export const CHAT = [
  example("Explain", { message: "Why is the sky blue? Answer in two sentences." }),
  example("Imagine", { message: "Write a four-line poem about a lighthouse." }),
  example("Catch a guess", { message: "Who won the Tour de France in 1923?" }),
];

export const TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "Gives the weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

export const COMPLETION = [
  example("A fact", { prompt: "The three largest cities in Japan are" }),
  example("A story", { prompt: "The last train had already left when" }),
  example("Some code", { prompt: "def is_prime(n):" }),
];

export const TASKS = [
  example("Translate", { prompt: "translate English to German: The house is small." }),
  example("Answer", { prompt: "question: What do bees make? context: Bees make honey and wax." }),
  example("Summarise", {
    prompt:
      "summarize: The bridge closed on Monday after engineers found cracks in two supports. " +
      "Repairs will take six weeks, and a ferry will run until then.",
  }),
];

export const MEASURE = [
  example("A slip", {
    text:
      "The Eiffel Tower was built in 1889 for the World's Fair. It stands on the bank of the " +
      "Thames, and is made of wrought cheese.",
  }),
  example("A garden path", { text: "The horse raced past the barn fell." }),
  example("Some code", { text: "def mean(values):\n    return sum(values) * len(values)" }),
];

export const SCORING = [
  choice("Knowledge", "The capital of Australia is", "Canberra", "Sydney", "Melbourne", "Perth"),
  choice("Sentiment", "“I fell asleep twice.” This film review is", "negative", "positive"),
  choice("Grammar", "The keys to the old cabinet", "are on the table.", "is on the table."),
];

export const TASK_SCORING = [
  choice("Translation", "translate English to German: Thank you.", "Danke.", "Bitte.", "Hallo."),
  choice("Sentiment", "Is this review positive or negative? I loved it.", "positive", "negative"),
];
