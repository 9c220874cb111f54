# Model-written prompts with their answers.
How do I wake up earlier?: Debes ir a la cama más temprano.
What should I eat for breakfast?: Puedes comer pan con fruta fresca.
Why is the sky blue?: El aire dispersa la luz azul.
How can I make new friends?: Puedes hablar con tus vecinos.
I feel tired today.: Es mejor descansar un poco hoy.
What is a good gift for my mother?: Una planta es un buen regalo.
How do I keep my room tidy?: Debes guardar cada cosa en su lugar.
Where can I borrow books?: Hay muchos libros en la biblioteca.
What should I wear in winter?: Es mejor llevar un buen abrigo.
Tell me something about cats.: Los gatos duermen muchas horas al día.
How do I make tea?: Debes poner el té en agua caliente.
My phone battery is low.: Puedes cargar tu teléfono ahora mismo.
What is the capital of Italy?: La capital es la ciudad de Roma.
How many days are in a week?: Una semana tiene siete días.
Suggest something to do this weekend.: Puedes dar un paseo por el parque.
How do I save a little money?: Debes guardar un poco cada mes.
Is walking good for me?: Sí, es muy bueno para la salud.
I lost my keys again.: Puedes buscar en tus bolsillos.
What do bees make?: Las abejas hacen miel y cera.
How can I sleep better?: Es mejor dormir sin luz ni ruido.
Which fruit is yellow?: El plátano es una fruta amarilla.
How do I learn to draw?: Debes dibujar un poco cada día.
What can I cook tonight?: Puedes hacer una sopa de verduras.
Why do we need water?: El cuerpo necesita agua para vivir.
My neighbour is too loud.: Puedes hablar con él con calma.
When does the sun come up?: El sol sale por la mañana.
How do I wash a wool jumper?: Debes usar agua fría y jabón suave.
Name a large animal.: El elefante es un animal muy grande.
I am bored.: Puedes leer un buen libro.
What is the best way to study?: Es mejor estudiar un poco cada día.
How often should I brush my teeth?: Debes hacerlo dos veces al día.
Where do fish live?: Los peces viven en el agua.
Give me a tip for a job interview.: Debes llegar temprano y hablar claro.
What colour is grass?: La hierba es de color verde.
How do I get to the airport cheaply?: El autobús es la opción más barata.
Can you recommend a hobby?: La pintura es una buena idea.
My hands are cold.: Puedes usar unos guantes de lana.
How long is an hour?: Una hora tiene sesenta minutos.
What should I pack for the beach?: Debes llevar una toalla y agua.
Why do dogs bark?: Los perros ladran para dar un aviso.
How do I say sorry to a friend?: Es mejor hablar con el corazón.
I have a headache.: Debes beber agua y descansar.
What goes well with rice?: El pollo va muy bien con arroz.
How do I remember names?: Puedes repetir cada nombre en voz alta.
Which season is the hottest?: El verano es la estación más cálida.
Should I take an umbrella?: Sí, es mejor llevar un paraguas.
How do I clean a window?: Puedes usar agua con vinagre.
Describe the moon.: La luna es grande y blanca.
What is a healthy snack?: Una manzana es una buena opción.
My computer is slow.: Debes cerrar los programas que no usas.
How can I relax after work?: Puedes tomar un baño caliente.
What do cows eat?: Las vacas comen hierba y heno.
Help me plan my morning.: Puedes empezar con un buen desayuno.
Is it hard to ride a bike?: No, es fácil con un poco de práctica.
Where should I keep milk?: Debes guardar la leche en la nevera.
I start a new job tomorrow.: Es una noticia muy buena.
How many months does a year have?: Un año tiene doce meses.
What game can two people play?: El ajedrez es un buen juego para dos.
How do I dry wet shoes?: Puedes poner papel dentro de los zapatos.
Why is exercise useful?: El ejercicio hace fuerte tu cuerpo.
Pick a colour for my kitchen.: El blanco es un color muy bonito.
How do I stop being late?: Debes salir de casa diez minutos antes.
What is snow made of?: La nieve es agua muy fría.
My soup is too salty.: Puedes añadir un poco de agua.
Which instrument is easy to learn?: La flauta es fácil de aprender.
How do I write a short letter?: Debes empezar con un saludo amable.
Tell me a fact about the sea.: El mar tiene mucha sal.
What should I do on a rainy day?: Puedes ver una película en casa.
Are eggs good for you?: Sí, los huevos son muy sanos.
I miss my family.: Puedes llamar a tu familia hoy.
How do birds fly?: Las aves vuelan con sus alas.
When should I do my homework?: Es mejor hacerla antes de cenar.
How can I run faster?: Debes entrenar tres veces por semana.
What is two plus three?: El resultado de la suma es cinco.
Suggest a name for a puppy.: Toby es un nombre muy bonito.
How do I take a nice photo?: Debes buscar una buena luz.
The baby will not stop crying.: Puedes cantar una canción suave.
What is bread made from?: El pan se hace con harina y agua.
Should I go by train or by car?: El tren es más cómodo y tranquilo.
How do I choose a password?: Debes usar una frase muy larga.
Good morning, how are you?: Estoy muy bien, gracias por preguntar.
What can I drink instead of coffee?: Puedes beber una taza de té.
Why do leaves fall?: Los árboles se preparan para el frío.
My shirt has a stain.: Debes lavar la camisa con agua fría.
How do I read more books?: Puedes leer diez páginas cada noche.
Where can I buy fresh vegetables?: Hay verduras frescas en el mercado.
What makes a good friend?: Un buen amigo es fiel y sincero.
I am nervous about my exam.: Debes respirar despacio y dormir bien.
How do I keep the house cool?: Puedes cerrar las cortinas por la tarde.
Which ocean is the biggest?: El Pacífico es el océano más grande.
What should I bring to a party?: Puedes llevar una tarta de chocolate.
How many legs does a spider have?: Una araña tiene ocho patas.
Is it okay to nap after lunch?: Sí, una siesta corta es buena.
Teach me to cross the road safely.: Debes mirar a los dos lados.
What can I do with old clothes?: Puedes dar tu ropa a otra persona.
Thank you for your help.: Es un placer poder ayudarte.
